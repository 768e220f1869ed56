"""One thin command a file: parse arguments, call finetune, print."""
