"""The tokens that both models are run on."""

from pathlib import Path

import torch
from torch import Tensor

LENGTH = 128
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
# One for each row: prose, a dialogue, figures and code.
_TEXTS = (
    "The ferry leaves the north pier at ten past six, and in winter it is still dark when the "
    "ropes come off. Most of the passengers know each other. They work at the hospital or the fish "
    "market on the other side, and they sit in the same places every morning. A woman by the "
    "window marks exercise books; two men share a newspaper and disagree about football. Halfway "
    "across, where the river meets the tide, the boat begins to roll, and everyone lifts their "
    "coffee from the table without looking up. The bridge that was meant to replace the ferry has "
    "been planned three times. Each time the money ran out, and nobody on board seemed to mind.",
    "Question: Why does bread go stale faster in the fridge than on the kitchen table?\nAnswer: "
    "Staling is mostly not a matter of drying out. When a loaf cools, the starch in it slowly "
    "forms crystals again, which makes the crumb firm. That happens fastest a few degrees above "
    "freezing.\nQuestion: So should I freeze it?\nAnswer: Yes, if you will not eat it within two "
    "or three days. Slice it first, and wrap it well.\nQuestion: Can stale bread be saved?\n"
    "Answer: For a short while. Heat melts the crystals, so five minutes in a hot oven will "
    "soften it, but it hardens again as it cools. Otherwise, make soup or breadcrumbs.",
    "A tank holds 1,200 litres of water. One pump fills it at 45 litres a minute, and a second at "
    "30. If both run, the rate is 45 + 30 = 75 litres a minute, so an empty tank is full after "
    "1200 / 75 = 16 minutes. Now suppose that a leak drains 15 litres a minute. The net rate "
    "falls to 60, and the time rises to 20 minutes, which is 25% longer. In general, t = V / (a + "
    "b - c), provided that a + b > c. The table lists the results for 2019, 2020 and 2021: the "
    "mean was 18.4 minutes, with a standard deviation of 2.7, and the longest run took 31.",
    'def merge(left, right):\n    """Merge two sorted lists into a new one."""\n    result = []\n'
    "    i = j = 0\n    while i < len(left) and j < len(right):\n        if left[i] <= right[j]:\n"
    "            result.append(left[i])\n            i += 1\n        else:\n            "
    "result.append(right[j])\n            j += 1\n    return result + left[i:] + right[j:]\n\n\n"
    "def sort(items):\n    if len(items) < 2:\n        return items\n    middle = len(items) // 2"
    "\n    return merge(sort(items[:middle]), sort(items[middle:]))\n\n\nprint(sort([5, 3, 8]))\n",
)


def tokens_for(folder: Path, vocabulary: int, longest: int) -> tuple[Tensor, str]:
    """[rows, length], and what they are. They are random if the folder has no usable tokenizer."""
    length = min(LENGTH, longest)
    rows = _tokenized(folder)
    if rows and all(len(row) >= length and max(row) < vocabulary for row in rows):
        return torch.tensor([row[:length] for row in rows]), "a built-in text"
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (len(_TEXTS), length), generator=generator), "random tokens"


def _tokenized(folder: Path) -> list[list[int]]:
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in _TOKENIZERS):
        return []
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        return [tokenizer(f"{text}\n\n{text}").input_ids for text in _TEXTS]
    except Exception:  # it needs code of the model's own, or a package that is not installed
        return []
