"""mistral-finetune's name for reformatting Glaive data, which reformat_data recognises."""

from finetune import command
from utils.reformat_data import main

if __name__ == "__main__":
    command.run(main)
