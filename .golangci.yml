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
  exclusions:
    rules:
      # The gateway carries sampling, logging and roots, so its tests use go-sdk's deprecated API for them.
      - linters: [staticcheck]
        text: "SA1019.*SEP-2577"

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
