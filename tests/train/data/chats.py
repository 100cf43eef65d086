"""Chat templates in the formats of three families, a tokenizer for them, and a loader."""

import json

import tokenizers

from tests.train.data.loaders import batches, loader

# As Llama 3's: a header for each turn, and trimmed text. It also writes the date.
LLAMA = (
    "{{ bos_token }}{{ strftime_now('%d %b %Y') }}{% for m in messages %}"
    "<|start|>{{ m.role }}<|end|>\n\n{{ m.content | trim }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|end|>\n\n{% endif %}"
)
# As Qwen3's: only the last answer keeps its reasoning, and it gets an empty one if it has none.
QWEN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "{% if '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}"
    "{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Gemma's: there is no system turn, so its text joins the first question. The roles must alternate.
GEMMA = (
    "{% set system = messages[0].content | trim + '\n\n' if messages[0].role == 'system' else '' %}{{ bos_token }}"
    "{% for m in messages[1 if system else 0:] %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<turn>{{ 'user' if m.role == 'user' else 'model' }}\n{{ system if loop.first }}{{ m.content | trim }}</turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|eot|>", "<|im_start|>", "<|im_end|>", "<turn>", "</turn>"]
VOCABULARY = 300


def save_chat_tokenizer(folder, template):
    """A byte-level BPE that puts <s> before a text, as Llama's does."""
    tokenizer = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    words = ["user assistant system model think Paris Rome And Italy France"] * 3
    tokenizer.train_from_iterator(words, VOCABULARY, special_tokens=SPECIAL, show_progress=False)
    opening = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = tokenizers.processors.Sequence([tokenizer.post_processor, opening])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


def chat(*texts, system=None):
    """A row whose messages take turns, the user's first."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + messages}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def finetuning(local=None, *, batch=1, length=128, outer=None, **settings):
    return loader(local, batch=batch, length=length, outer={"name": "finetuning", **(outer or {})}, **settings)


def marked(spec, tokenizer=None):
    """Each sample's text, with the learnt tokens in brackets."""
    backend = tokenizer and tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    texts = []
    for batch in batches(spec):
        for ids, labels, length in zip(batch["input_ids"], batch["labels"], batch["lengths"], strict=True):
            text = ""
            for token, label in zip(ids[:length].tolist(), labels.tolist(), strict=False):
                assert label in (token, -100)
                word = backend.decode([token], skip_special_tokens=False) if backend else chr(token)
                text += f"[{word}]" if label == token else word
            assert (labels[length:] == -100).all()
            texts.append(text.replace("][", ""))
    return texts
