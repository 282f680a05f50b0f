# A task for lm-eval in which the model writes its answer. Run it from the checkout's root.
task: facts_written
dataset_path: json
dataset_kwargs: {data_files: {test: examples/lm_eval/facts.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}} ({{choices | join(', ')}})\nAnswer:"
doc_to_target: "{{choices[answer]}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 16, temperature: 0}
filter_list:
  - name: first_choice
    filter:
      - function: regex
        regex_pattern: '\b(Paris|Lima|Oslo|Mars|Earth|Venus|red|blue|green|cat|dog|fish)\b'
      - {function: take_first}
metric_list: [{metric: exact_match, ignore_case: true}]
