"""Makes rows of four ranked answers from a file of pairs, for the benchmark of trees."""

import json

ANSWERS = 4


def write_ranked(path, data, tokenizer):
    """Each prompt gets its own two answers and those of the next row, so the lengths stay the file's own."""

    def answers(row):
        return [tokenizer.decode(list(ids), skip_special_tokens=True) for ids in data.train[row].completions]

    rows = (
        {
            "prompt": data.train_originals[row].prompt.given,
            "answers": answers(row) + answers(row + 1),
            "ranks": list(range(1, ANSWERS + 1)),
        }
        for row in range(len(data.train) - 1)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows if len(set(row["answers"])) == ANSWERS))
    return path


def own_tokens(pairs):
    """The tokens of the pairs' trees: their distinct prefixes, but for the first token, which nothing predicts."""
    sequences = {(pair.tree, *pair.prompt, *answer) for pair in pairs for answer in pair.completions}
    return len({hash(sequence[:end]) for sequence in sequences for end in range(3, len(sequence) + 1)})
