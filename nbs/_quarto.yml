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
    grid:
      body-width: 1100px  # a line of code is up to 120 characters
    code-overflow: wrap
    html-math-method: mathml  # needs no script from elsewhere
