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
    include-in-header:
      text: |
        <style>
        pre { font-size: .78em }
        .cell-output pre code { white-space: pre-wrap }
        .blockquote { color: inherit }
        </style>
    html-math-method: mathml  # needs no script from elsewhere
