"""A small tokenizer with a chat template, models that fit it, and rows of text."""

import copy
import functools

import tokenizers
import torch
import transformers

from tests.support.language_models import tiny

TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
SPECIAL = ["<pad>", "<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
PAIRS = [
    ("Name a colour.", " Red, like the sky at night."),
    ("What follows one and two?", " Three."),
    ("Say hello", " Hello there, and good day to you!"),
    ("Which animal barks at the door all night?", " The dog."),
    ("Count.", " One, two, three, four."),
]
VOCABULARY = 320


@functools.cache
def _trained():
    found = tokenizers.ByteLevelBPETokenizer()
    texts = [prompt + answer for prompt, answer in PAIRS]
    found.train_from_iterator(texts, VOCABULARY, 1, False, special_tokens=SPECIAL)
    return tokenizers.Tokenizer.from_str(found.to_str())


def tokenizer(around="$A", template=TEMPLATE, **options):
    """`around` says which special tokens it puts round a text."""
    backend = copy.deepcopy(_trained())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=around, pair=f"{around} $B:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"} | options
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **tokens
    )


def model(family="LlamaForCausalLM", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 128, "initializer_range": 0.3}
    return tiny(family, **sizes | options)


def completions():
    return [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]


def said(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text.strip()} for at, text in enumerate(texts)]


def chats():
    rows = [said(*pair) for pair in PAIRS[:3]]
    rows += [
        said(*PAIRS[3], *PAIRS[4]),
        [{"role": "system", "content": "Be brief."}, *said(*PAIRS[0])],
    ]
    return [{"messages": each} for each in rows]


def seen_by(module):
    """Returns a list that gets each row's ids and labels, without padding, as the module does."""
    rows = []

    def note(_, args, given):
        for at, mask in enumerate(given["attention_mask"].bool()):
            labels = given["labels"][at]
            is_target = module.config.is_encoder_decoder
            labels = (
                labels[labels != -100] if is_target else labels[mask] if labels.ndim else labels
            )
            rows.append((given["input_ids"][at][mask].tolist(), labels.tolist()))

    module.register_forward_pre_hook(note, with_kwargs=True)
    return rows
