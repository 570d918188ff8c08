project:
  type: website

website:
  title: fgvc_fast
  search: true
  page-navigation: true
  sidebar:
    style: docked  # tests/build_site.py lists the notebooks here, in file order

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    html-math-method: mathml  # needs no script from elsewhere
