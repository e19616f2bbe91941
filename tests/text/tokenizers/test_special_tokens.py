"""Which ids are BOS and EOS, that text never gives them, and when the choice is questioned."""

import json
import warnings

import pytest

import torchshards as ts
from torchshards.text.tokenizers.tokenizer import backend_of, warn_of_choices

from support import documents_of
from support.tokenizer_files import (
    added,
    bpe,
    by_transformers,
    hub_file,
    template,
    write_ranks,
    write_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "was <s>5</s> now 3"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BART_IDS = [7325, 28696, 29, 15698, 245, 49138, 29, 15698, 122, 155]
# BOS, EOS, PAD and the ids of TEXT. transformers makes control ids of it with a Unigram model,
# so those two are SentencePiece's own (plus one for XLM-R, as in its model).
REAL = {
    "openai-community/gpt2": (
        (50256, 50256, None),
        [9776, 1279, 82, 29, 20, 3556, 82, 29, 783, 513],
    ),
    "FacebookAI/xlm-roberta-base": (
        (0, 2, 1),
        [509, 4426, 7, 2740, 758, 42946, 7, 2740, 5036, 138],
    ),
    "google-t5/t5-small": ((None, 1, 0), [47, 3, 2, 7, 3155, 755, 2, 87, 7, 3155, 230, 220]),
    "FacebookAI/roberta-base": ((0, 2, 1), BART_IDS),
    "facebook/bart-large-cnn": ((0, 2, 1), BART_IDS),
    "google-bert/bert-base-uncased": (
        (101, 102, 0),
        [2001, 1026, 1055, 1028, 1019, 1026, 1013, 1055, 1028, 2085, 1017],
    ),
    CHAT: ((1, 2, 2), [10591, 2067, 99, 46, 37, 9617, 99, 46, 1209, 216, 35]),
    "answerdotai/ModernBERT-base": (
        (50281, 50282, 50283),
        [4238, 654, 84, 31, 22, 870, 84, 31, 1024, 495],
    ),
}


def warnings_for(tokenizer, bos=False, eos=True, given=()):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_choices(tokenizer, bos=bos, eos=eos, given=given)
    return " ".join(str(warning.message) for warning in caught)


def prepared(tmp_path, tokenizer, text, **options):
    return documents_of(ts.prepare(iter([text]), tmp_path / "out", tokenizer, workers=1, **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_agree_with_transformers(name):
    hub_file(name)
    tokenizer, (specials, ids) = ts.load_tokenizer(name), REAL[name]
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == specials
    assert tokenizer.encode(TEXT) == ids
    assert bool(warnings_for(tokenizer)) == ("gpt2" not in name and "t5" not in name)
    if (reference := by_transformers(hub_file(name, "config.json").parent)) is None:
        return
    bos = reference.bos_token_id if reference.bos_token else reference.cls_token_id
    eos = reference.eos_token_id if reference.eos_token else reference.sep_token_id
    assert (bos, eos, reference.pad_token_id) == specials
    assert tokenizer.vocab_size == len(reference)
    if "Modern" in name:
        assert ts.load_tokenizer(reference).eos_id == eos
    plain = "It's a naïve test, at 12.50 o'clock."
    assert tokenizer.encode(plain) == reference.encode(plain, add_special_tokens=False)
    controls = set(reference.all_special_ids) - {reference.unk_token_id}
    assert controls.isdisjoint(tokenizer.encode(" a ".join(reference.all_special_tokens)))


def test_modernberts_file_alone_ends_with_sep(tmp_path):
    name = "answerdotai/ModernBERT-base"
    (tmp_path / "tokenizer.json").write_bytes(hub_file(name).read_bytes())
    assert ts.load_tokenizer(tmp_path).eos_id == 50282


@pytest.mark.parametrize("tags_are_special", [False, True])
def test_gemmas_file_alone_ends_with_eos_and_not_the_html_tag(tmp_path, tags_are_special):
    pieces = ["<pad>", "<eos>", "<bos>", "<s>", "</s>", "a"]
    tokens = [added(i, piece, i < 3 or tags_are_special) for i, piece in enumerate(pieces[:5])]
    write_tokenizer(tmp_path, bpe(pieces), tokens, post_processor=template(tokens[2:3]))
    tokenizer = ts.load_tokenizer(tmp_path)
    assert tokenizer.encode("a", bos=True, eos=True) == [2, 5, 1]
    assert not warnings_for(tokenizer, bos=True)
    if not tags_are_special:
        assert tokenizer.encode("<s>a</s>") == [3, 5, 4]


@pytest.mark.slow
def test_an_eos_that_only_the_config_defines_is_used_and_stored(tmp_path, gpt2):
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    (folder / "tokenizer.json").write_bytes(backend_of(gpt2).stored_file())
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|eod|>",
        "added_tokens_decoder": {"50257": {"content": "<|eod|>", "special": True}},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert prepared(tmp_path, folder, "a<|eod|>") == [[*gpt2.encode("a<|eod|>"), 50257]]
    stored = ts.load_tokenizer(tmp_path / "out")
    assert (stored.decode([64, 50257]), stored.vocab_size) == ("a<|eod|>", 50258)
    assert backend_of(stored).fingerprint() == backend_of(ts.load_tokenizer(folder)).fingerprint()
    if reference := by_transformers(folder):
        assert reference.eos_token_id == 50257


TWO_ENDS = [added(2, "<|endoftext|>"), added(3, "<stop>")]
CONFIGS = {
    "special_tokens_map.json alone": ({"model_max_length": 9}, {"eos_token": "<stop>"}, "ab", 3),
    "the map overrides an old config": (
        {"eos_token": "<|endoftext|>"},
        {"eos_token": {"content": "<stop>"}},
        "ab",
        3,
    ),
    "a new config overrides the map": (
        {"eos_token": "<stop>", "added_tokens_decoder": {}},
        {"eos_token": "<|endoftext|>"},
        "ab",
        3,
    ),
    "an ordinary token that only the config defines": (
        {
            "eos_token": "<|eod|>",
            "added_tokens_decoder": {
                "5": {"content": "<|eod|>", "special": True},
                "4": {"content": "<think>", "special": False},
            },
        },
        None,
        "a<think>b",
        5,
    ),
}


@pytest.mark.parametrize(("config", "tokens_map", "text", "eos_id"), CONFIGS.values(), ids=CONFIGS)
def test_the_files_beside_it_count_as_in_transformers(tmp_path, config, tokens_map, text, eos_id):
    write_tokenizer(tmp_path, bpe("ab"), TWO_ENDS, config=config, tokens_map=tokens_map)
    ids = ts.load_tokenizer(tmp_path).encode(text, eos=True)
    assert ids == [0, *([4] if "<think>" in text else []), 1, eos_id]
    if reference := by_transformers(tmp_path):
        assert ids == [*reference.encode(text), reference.eos_token_id]


def test_a_named_eos_that_nothing_defines_is_not_replaced_by_a_guess(tmp_path):
    folder = write_tokenizer(tmp_path / "t", bpe("ab"), TWO_ENDS, config={"eos_token": "<gone>"})
    with pytest.raises(ValueError, match=r"names <gone>, which is not in its vocab.*eos_id="):
        prepared(tmp_path, folder, "a")
    assert prepared(tmp_path, folder, "a", eos_id=3) == [[0, 3]]
    # Under another name, the file need not be the one that the config describes.
    assert ts.load_tokenizer((folder / "tokenizer.json").rename(folder / "own.json")).eos_id == 2


def test_added_tokens_have_the_ids_that_the_library_gives_them(tmp_path):
    tokens = [added(0, "<new>", special=False), added(9, "</s>")]
    write_tokenizer(tmp_path, bpe("ab"), tokens, config={"eos_token": "</s>"})
    tokenizer = ts.load_tokenizer(tmp_path)
    assert tokenizer.encode("a<new>", eos=True) == [0, 2, 3]
    assert "its files say 9" in warnings_for(tokenizer)
    if reference := by_transformers(tmp_path):
        assert reference.eos_token_id == 3


def test_vocab_size_covers_every_id(tmp_path):
    def size(model, tokens, **ids):
        return ts.load_tokenizer(write_tokenizer(tmp_path, model, tokens), **ids).vocab_size

    assert size(bpe("ab"), [added(0, "<misnumbered>", special=False)]) == 3
    assert size(bpe("ab") | {"vocab": {"a": 0, "b": 40}}, []) == 41
    assert size(bpe("ab"), [added(2, "<pad>")]) == 3
    assert (size(bpe("ab"), [], eos_id=7), size(bpe("ab"), [], bos_id=9)) == (8, 10)


LETTERS = list("ab</s>")  # ids 2 to 7
PIECES = ["<unk>", "</s>", *LETTERS]
UNIGRAM = {
    "unk_id": 0,
    "vocab": [[piece, -5.0 if piece in LETTERS else 0.0] for piece in PIECES],
}
CONTROLS = [added(0, "<unk>"), added(1, "</s>")]
SPELLINGS = {
    "Unigram with no type": (UNIGRAM, CONTROLS, [4, 5, 6, 7]),
    "Unigram with no added tokens": ({"type": "Unigram"} | UNIGRAM, [], [4, 5, 6, 7]),
    "an EOS that is not flagged special": (bpe(PIECES), [added(1, "</s>", False)], [4, 5, 6, 7]),
    "merges that end in EOS": (
        bpe([*PIECES, "</", "s>"], ["< /", "s >", "</ s>"]),
        CONTROLS,
        [8, 9],
    ),
    "ignore_merges": (bpe(PIECES, ignore_merges=True), CONTROLS, [4, 5, 6, 7]),
    "WordLevel": (
        {"type": "WordLevel", "unk_token": "<unk>", "vocab": bpe(PIECES)["vocab"]},
        CONTROLS,
        [0],
    ),
}


@pytest.mark.parametrize(("model", "tokens", "ids"), SPELLINGS.values(), ids=SPELLINGS)
def test_text_that_spells_eos_does_not_end_the_document(tmp_path, model, tokens, ids):
    folder = write_tokenizer(tmp_path / "t", model, tokens, config={"eos_token": "</s>"})
    assert prepared(tmp_path, folder, "</s>") == [[*ids, 1]]
    assert ts.load_tokenizer(tmp_path / "out").encode("</s>") == ids
    assert ts.load_tokenizer(folder).decode([1]) == "</s>"


def test_an_ordinary_piece_that_is_also_special_is_still_used_for_text(tmp_path):
    write_tokenizer(tmp_path, bpe(["#", "##"], ["# #"]), [added(1, "##")])
    assert ts.load_tokenizer(tmp_path).encode("##") == [1]


def test_a_chat_models_end_of_turn_is_questioned_unless_it_was_chosen():
    hub_file(CHAT)
    tokenizer = ts.load_tokenizer(CHAT)
    said = warnings_for(tokenizer)
    assert "<|im_end|> (2), ends a turn" in said and "<|endoftext|> (0)" in said
    assert "<|im_start|> (1), starts a turn" in warnings_for(tokenizer, bos=True, eos=False)
    assert not warnings_for(tokenizer, eos=False)
    assert not warnings_for(ts.load_tokenizer(tokenizer, eos_id=2))
    assert not warnings_for(ts.load_tokenizer(tokenizer, bos_id=0, eos_id=0), bos=True)
    assert "ends a turn" in warnings_for(ts.load_tokenizer(tokenizer, bos_id=0))


@pytest.mark.parametrize("eos", ["<|eot_id|>", "<end_of_turn>", "<|end|>", "<|EOT|>", "<|return|>"])
def test_other_ends_of_turn_are_known(tmp_path, eos):
    write_tokenizer(tmp_path, bpe("a"), [added(1, eos)], config={"eos_token": eos})
    assert f"{eos} (1), ends a turn" in warnings_for(ts.load_tokenizer(tmp_path))


@pytest.mark.parametrize("by_config", [False, True])
def test_leaving_out_a_bos_that_is_always_added_is_questioned(tmp_path, by_config):
    tokens = [added(1, "<s>"), added(2, "</s>")]
    how = (
        {"config": {"add_bos_token": True}}
        if by_config
        else {"post_processor": {"type": "Sequence", "processors": [template(tokens[:1])]}}
    )
    tokenizer = ts.load_tokenizer(write_tokenizer(tmp_path, bpe("a"), tokens, **how))
    assert "BOS, <s> (1), is put before every text" in warnings_for(tokenizer)
    assert not warnings_for(tokenizer, bos=True)
    assert not warnings_for(tokenizer, given={"bos"})


def test_a_guess_between_two_usual_names_is_questioned(tmp_path):
    write_tokenizer(tmp_path, bpe("a"), [added(1, "</s>"), added(2, "<|endoftext|>")])
    said = warnings_for(ts.load_tokenizer(tmp_path))
    assert "<|endoftext|> (2) is a guess, and </s> (1) could be meant" in said


@pytest.mark.parametrize("name", ["gpt2", "tiktoken:gpt2", "bytes"])
def test_ordinary_tokenizers_are_not_questioned(gpt2, name):
    tokenizer = ts.load_tokenizer(name)
    assert not warnings_for(tokenizer) and not warnings_for(tokenizer, bos=True)


@pytest.mark.slow
def test_a_rank_file_of_llama_3s_size_needs_its_eos(tmp_path):
    filler = (b"\xff" + number.to_bytes(3, "big") for number in range(128000 - 256))
    path = write_ranks(tmp_path / "tokenizer.model", filler)
    tokenizer = ts.load_tokenizer(path, pattern="cl100k_base")
    with pytest.raises(ValueError, match=r"Llama 3's, whose end-of-text is 128001.*eos_id="):
        prepared(tmp_path, tokenizer, "a")
    assert prepared(tmp_path, tokenizer, "a", eos_id=128001) == [[97, 128001]]
    assert ts.load_tokenizer(tmp_path / "out").decode([97, 128001]) == "a<|endoftext|>"


def test_the_ids_guessed_for_another_rank_file_are_questioned(tmp_path):
    tokenizer = ts.load_tokenizer(write_ranks(tmp_path / "own.tiktoken"), pattern="r50k_base")
    assert "EOS is a guess: 256" in warnings_for(tokenizer)
    chosen = ts.load_tokenizer(tokenizer, eos_id=257)
    assert not warnings_for(chosen)
    assert "BOS is a guess: 256" in warnings_for(chosen, bos=True)
