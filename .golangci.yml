version: "2"

run:
  build-tags: [interop]

linters:
  default: standard
  enable:
    - copyloopvar
    - errorlint
    - intrange
    - misspell
    - modernize
    - nolintlint
    - unconvert
    - usestdlibvars

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
