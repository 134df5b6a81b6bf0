- id: policyloop-lint
  name: policyloop lint
  description: Check policyloop policies for mistakes.
  entry: policyloop lint
  args: [policies]
  language: python
  files: \.toml$
  pass_filenames: false
