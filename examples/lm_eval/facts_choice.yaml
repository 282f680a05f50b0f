# A task for lm-eval that scores each choice by its logprobs. Run it from the checkout's root.
task: facts_choice
dataset_path: json
dataset_kwargs: {data_files: {test: examples/lm_eval/facts.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
