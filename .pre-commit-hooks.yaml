- id: rsi
  name: rsi.py guards
  description: Check the staged change against this repository's guards. The commit's message may waive one.
  language: script
  entry: rsi.py check --staged --message
  stages: [commit-msg]
