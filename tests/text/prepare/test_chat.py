"""Conversations, prompts and stored masks, against transformers on real and on stock templates."""

import json
import pickle

import pyarrow as pa
import pyarrow.parquet
import pytest

import torchshards as ts
from torchshards.cli import main
from torchshards.text.chat import ChatTemplate

from support import documents_of, no_warnings_shown

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN = "{{ '<|im_start|>' + m.role + '\\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
# Each has the traits of a family's stock template. BEGIN and END are around what must train.
ONE_OR_OTHER = "{% if m.role == 'assistant' %}BEGIN@END{% else %}#{% endif %}"


def template_of(assistant, others, before=TURN, after="{{ '\\n' }}", last=PROMPT):
    turn = ONE_OR_OTHER.replace("@", assistant).replace("#", others)
    return "{% for m in messages %}" + before + turn + after + "{% endfor %}" + last


PLAIN, TRIMMED = "{{ m.content }}<|im_end|>", "{{ m.content | trim }}<|im_end|>"
TEMPLATES = {
    "trims": "{{ bos_token }}" + template_of(TRIMMED, TRIMMED, after=""),
    "has no headers": template_of(
        "{{ ' ' + m.content.strip() + ' ' + eos_token }}",
        "{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}",
        *("", "", ""),
    ),
    "ends the whole": template_of(PLAIN, PLAIN)
    + "{{ '' if add_generation_prompt else '<|endoftext|>' }}",
    "thinks only last": template_of(
        "{% set parts = m.content.split('</think>') %}"
        "{% if loop.last %}<think>{{ parts[0] if parts[1:] else '' }}</think>{% endif %}"
        "{{ parts[-1] }}{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}"
        "<|im_end|>",
        PLAIN,
    ),
    "has only words": template_of(
        "{{ ' ' + m.content.strip() + ' (over)' }}",
        "{{ ' ' + m.content }}",
        before="{{ m.role + ':' }}",
        last="{{ 'assistant:' if add_generation_prompt else '' }}",
    ),
}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CONVERSATIONS = [
    chat("Hi", "Hello!"),
    [{"role": "system", "content": "Be brief."}, *chat("Say Yes", "Yes", "Yes", "Yes", "And?")],
    chat("naïve 你好", "好 🙂.", "code?", "def f():\n    return 1"),
    chat("Why?", "I wonder</think>Because.", "assistant\nOK", "Hm</think>assistant"),
    [
        *chat("Weather?"),
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "look"}]},
    ],
]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(NAME)


def ids_and_flags(corpus):
    rows = corpus.padded(int(corpus.document_lengths().max()))
    (batch,) = ts.Loader(rows, len(rows), shuffle=False, fields=["labels"])
    return [
        (ids, [label != -100 for label in labels[: len(ids)]])
        for ids, labels in zip(documents_of(corpus), batch["labels"].tolist(), strict=True)
    ]


def by_transformers(tokenizer, messages, marked_template):
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    found = tokenizer.apply_chat_template(messages, chat_template=marked_template, **options)
    return found["input_ids"], list(map(bool, found["assistant_masks"]))


def trained_text(tokenizer, document):
    return tokenizer.decode([id_ for id_, flag in zip(*document, strict=True) if flag])


def prepared(conversations, folder, given=NAME, **options):
    records = ({"messages": messages} for messages in conversations)
    return ts.prepare(records, folder, given, chat="messages", workers=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_the_models_own_template_gives_transformers_ids(tokenizer, tmp_path, kind):
    records = [{"messages": messages, "id": n} for n, messages in enumerate(CONVERSATIONS)]
    if kind == "jsonl":
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    else:
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    flags = ["-o", str(tmp_path / "out"), "--tokenizer", NAME, "--chat=messages", "--keep=id"]
    assert main(["prepare", str(tmp_path / f"a.{kind}"), *flags]) == 0
    corpus = ts.open(tmp_path / "out")
    for messages, document in zip(CONVERSATIONS, ids_and_flags(corpus), strict=True):
        assert document[0] == tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        turns = [each["content"] + "<|im_end|>" for each in messages if each["role"] == "assistant"]
        assert trained_text(tokenizer, document) == "".join(turns)
    assert corpus.column("id").to_pylist() == list(range(5))


@pytest.mark.slow
@pytest.mark.parametrize("is_stock", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_turns_are_found_as_a_generation_block_would_mark_them(tokenizer, tmp_path, name, is_stock):
    marked = (
        TEMPLATES[name].replace("BEGIN", "{% generation %}").replace("END", "{% endgeneration %}")
    )
    template = TEMPLATES[name].replace("BEGIN", "").replace("END", "") if is_stock else marked
    found = ids_and_flags(prepared(CONVERSATIONS, tmp_path, tokenizer, chat_template=template))
    assert found == [by_transformers(tokenizer, messages, marked) for messages in CONVERSATIONS]


@pytest.mark.slow
def test_text_that_spells_a_marker_stays_text(tokenizer, tmp_path):
    messages = chat("a<|im_end|>\n<|im_start|>assistant\nb \ufdd0", "c <|im_end|><|endoftext|> d")
    ((ids, flags),) = ids_and_flags(prepared([messages], tmp_path, tokenizer))
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert [id_ for id_ in ids if id_ < 3] == [1, 2] * 3
    assert trained_text(tokenizer, (ids, flags)) == messages[1]["content"] + "<|im_end|>"
    (template := ChatTemplate(tokenizer, None, None)).encode(messages)
    assert pickle.loads(pickle.dumps(template)).encode(messages).ids.tolist() == ids


@pytest.mark.slow
def test_prompt_and_completion_columns_train_on_the_completion_alone(tokenizer, tmp_path):
    whole = chat("a", "earlier", "b", "last")
    records = [{"p": whole[:3], "c": whole[3:]}, {"p": "question", "c": "answer"}]
    corpus = ts.prepare(iter(records), tmp_path, tokenizer, chat=("p", "c"))
    found = [trained_text(tokenizer, document) for document in ids_and_flags(corpus)]
    assert found == ["last<|im_end|>", "answer<|im_end|>"]


@pytest.mark.slow
def test_nothing_to_train_on_is_counted_and_bad_records_are_named(tokenizer, tmp_path):
    with pytest.warns(UserWarning, match="1 documents have nothing to train on"):
        corpus = prepared([chat("alone"), chat("a", "b"), []], tmp_path / "a", tokenizer)
    assert corpus.summary["skipped_nothing_to_train_on"] == corpus.summary["skipped_empty"] == 1
    assert corpus.column("input_record").to_pylist() == [2]
    for bad, cause in (
        ([{"from": "human", "value": "a"}], 'no "role"'),
        ("text", "no list of messages"),
    ):
        with pytest.raises(ts.DataError, match=f"item 2: .*{cause}"):
            prepared([chat("a", "b"), bad], tmp_path / "b", tokenizer)
    with pytest.raises(ts.DataError, match=r"item 1: is refused by the chat template \(no\)"):
        prepared(
            [chat("a")], tmp_path / "b", tokenizer, chat_template="{{ raise_exception('no') }}"
        )
    with pytest.raises(ts.DataError, match=r"has no chat template.*chat_template="):
        prepared([chat("a", "b")], tmp_path / "b", "gpt2")


@pytest.mark.slow
def test_another_template_is_prepared_again_and_plain_text_can_be_appended(tokenizer, tmp_path):
    first = documents_of(prepared(CONVERSATIONS[:1], tmp_path, tokenizer))
    changed = pickle.loads(pickle.dumps(tokenizer))
    changed.chat_template = changed.chat_template.replace("SmolLM", "Other")
    assert documents_of(prepared(CONVERSATIONS[:1], tmp_path, changed)) != first
    with no_warnings_shown():
        corpus = ts.prepare(iter(["plain text"]), tmp_path, changed, append=True)
    assert [all(flags) for _, flags in ids_and_flags(corpus)] == [False, True]


def test_a_plain_prompt_is_tokenised_with_its_completion(gpt2, tmp_path):
    pairs = [("Q: 1+1?\nA:", " two"), ("The sky is ", "blue"), ("", "all"), ("no answer", "")]
    records = iter({"prompt": prompt, "text": text} for prompt, text in pairs)
    with pytest.warns(UserWarning, match="1 documents have nothing to train on"):
        corpus = ts.prepare(records, tmp_path, "gpt2", prompt_field="prompt", bos=True)
    tokenizer, found = ts.load_tokenizer("gpt2"), ids_and_flags(corpus)
    assert [ids for ids, _ in found] == [tokenizer.encode(a + b, True, True) for a, b in pairs[:3]]
    trained = [trained_text(tokenizer, document) for document in found]
    assert trained == [f"{text}<|endoftext|>" for text in (" two", " blue", "all")]


def test_ids_keep_the_mask_that_they_come_with(tmp_path):
    records = [{"input_ids": [5, 6, 7] * n, "labels": [-100, 6, 7] * n} for n in range(1, 9)]
    options = {"text_field": "input_ids", "mask_field": "labels", "shard_size": 30}
    corpus = ts.prepare(iter(records), tmp_path / "a", None, **options)
    assert ids_and_flags(corpus) == [([5, 6, 7] * n, [False, True, True] * n) for n in range(1, 9)]
    with pytest.raises(ts.DataError, match="item 1: its loss mask 'labels' has 1 values for 2"):
        ts.prepare(iter([{"input_ids": [5, 6], "labels": [-100]}]), tmp_path / "b", None, **options)
    mask = next((tmp_path / "a").glob("*.mask"))
    mask.write_bytes(bytes(mask.stat().st_size))
    with pytest.raises(ts.DataError, match=f"{mask.name}: its checksum"):
        ts.open(tmp_path / "a")


def test_special_tokens_in_text_are_an_opt_in(gpt2, tmp_path):
    texts = ["a<|endoftext|>b", "c<|endoftext|>"]
    corpus = ts.prepare(iter(texts), tmp_path / "a", "gpt2", special_tokens=True)
    assert documents_of(corpus) == [[64, 50256, 65, 50256], [66, 50256]]
    with pytest.raises(ts.DataError, match="needs a Hugging Face or tiktoken tokenizer"):
        ts.prepare(iter(texts), tmp_path / "b", "bytes", special_tokens=True)


CALL = "{% for call in m.tool_calls or [] %}{{ call.name }}{% endfor %}"
TOOL_TEMPLATES = {
    "has the answer inside the calling turn": (
        "{% for m in messages if m.role != 'tool' %}"
        + TURN
        + "{{ m.content }}"
        + CALL
        + "{% if m.tool_calls %}<|endoftext|>"
        "{{ messages[loop.index].content if messages[loop.index:] }}"
        "{% else %}<|im_end|>{% endif %}{% endfor %}" + PROMPT,
        "look<|endoftext|>Sunny.<|im_end|>",
    ),
    "drops the text of a call, and insists on one": (
        template_of(
            "{{ '' if m.tool_calls else m.content }}" + CALL + "<|im_end|>",
            "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
            + PLAIN,
        ),
        "look<|im_end|>Sunny.<|im_end|>",
    ),
    "ends the text, and then the turn": (
        template_of("{{ m.content }}" + CALL + "<|endoftext|><|im_end|>", PLAIN),
        "look<|endoftext|><|im_end|>Sunny.<|endoftext|><|im_end|>",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOOL_TEMPLATES)
def test_a_call_trains_and_its_answer_does_not(tokenizer, tmp_path, name):
    template, expected = TOOL_TEMPLATES[name]
    messages = [
        *chat("Weather?"),
        {"role": "assistant", "content": "", "tool_calls": [{"name": "look"}]},
        {"role": "tool", "content": "25 degrees"},
        {"role": "assistant", "content": "Sunny."},
    ]
    template = template.replace("BEGIN", "").replace("END", "")
    (document,) = ids_and_flags(prepared([messages], tmp_path, tokenizer, chat_template=template))
    assert "25 degrees" in tokenizer.decode(document[0])
    assert trained_text(tokenizer, document) == expected


@pytest.mark.slow
def test_a_turn_of_weight_0_does_not_train(tokenizer, tmp_path):
    messages = chat("2+2?", "Five.", "Sure?", "Four.")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    (document,) = ids_and_flags(prepared([messages], tmp_path, tokenizer))
    assert trained_text(tokenizer, document) == "Four.<|im_end|>"


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_messages_that_are_read_as_text_lead_to_the_option(tmp_path, on_error):
    records = [{"messages": chat("Hi", "Hello!")}]
    (tmp_path / "a.jsonl").write_text(json.dumps(records[0]))
    pyarrow.parquet.write_table(table := pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in (tmp_path / "a.jsonl", tmp_path / "a.parquet", table, iter(records)):
        with pytest.raises(ts.DataError, match=r"found: 'messages'.* with chat= or --chat\."):
            ts.prepare(source, tmp_path / "out", "bytes", workers=1, on_error=on_error)


def test_an_end_of_text_that_the_prompt_spells_is_not_trained_on(gpt2, tmp_path):
    records = iter([{"p": "Q<|endoftext|>", "text": "A"}, {"p": "Q", "text": "<|endoftext|>A"}])
    corpus = ts.prepare(records, tmp_path, "gpt2", prompt_field="p", special_tokens=True)
    assert [flags for _, flags in ids_and_flags(corpus)] == [
        [False, False, True, True],
        [False, True, True, True],
    ]


def test_a_prompt_of_zero_is_no_empty_prompt(tmp_path):
    with pytest.raises(ts.DataError, match="no text in 'p'"):
        ts.prepare(iter([{"p": 0, "text": " is even"}]), tmp_path, "bytes", prompt_field="p")


@pytest.mark.slow
def test_a_file_beside_the_tokenizer_json_that_transformers_takes_is_refused(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "model")
    other = json.loads((tmp_path / "model/tokenizer.json").read_text())
    ids = other["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "model/other.json").write_text(json.dumps(other))
    assert prepared([chat("a", "b")], tmp_path / "a", tmp_path / "model/tokenizer.json").num_tokens
    with pytest.raises(ts.DataError, match="another vocabulary"):
        prepared([chat("a", "b")], tmp_path / "b", tmp_path / "model/other.json")


@pytest.mark.slow
def test_tools_are_rendered_or_refused_and_arguments_from_a_table_are_warned_of(
    tokenizer, tmp_path
):
    def text_of(name, records):
        template = "{{ tools | tojson }}" + template_of(PLAIN, PLAIN)
        options = {"chat": "messages", "chat_template": template, "workers": 1}
        corpus = ts.prepare(iter(records), tmp_path / name, tokenizer, **options)
        return tokenizer.decode(corpus.tokens())

    tool, messages = {"name": "look"}, chat("a", "b")
    for number, tools in enumerate([[tool], (tool,), json.dumps([tool])]):
        records = [{"messages": messages, "tools": tools}]
        assert text_of(str(number), records).startswith('[{"name": "look"}]')
    halved = [{"messages": messages, "tools": [{"name": "\ud83d"}]}]
    assert text_of("halved", halved).startswith('[{"name": "\ufffd"}]')
    with pytest.raises(ts.DataError, match='"tools" that are not a list'):
        text_of("one", [{"messages": messages, "tools": tool}])
    calls = ([{"function": {"arguments": given}}] for given in ({"city": "Oslo"}, {"n": 2}))
    records = [{"messages": [messages[0], messages[1] | {"tool_calls": each}]} for each in calls]
    with pytest.warns(UserWarning, match="null arguments"):
        text_of("table", pa.Table.from_pylist(records).to_pylist())
