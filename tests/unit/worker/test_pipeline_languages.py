"""Multilingual translators, tiny and random."""

import pytest
import transformers as hf

from handrail.core.errors import HandrailError
from tests.support.pipelines import ask, save

SIZES = {
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "max_position_embeddings"), 16),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
}


def test_languages_become_the_tokens_that_the_model_was_trained_with(tmp_path):
    vocabulary = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefgh"])}
    languages = ["eng_Latn", "fra_Latn", "deu_Latn"]
    tokenizer = hf.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=languages)
    config = hf.M2M100Config(vocab_size=len(tokenizer), init_std=1.0, **SIZES)
    folder = save(tmp_path, hf.M2M100ForConditionalGeneration, config, tokenizer)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)

    def translate(source, target, text="abc"):
        tokenizer.src_lang, first = source, tokenizer.convert_tokens_to_ids(target)
        inputs = tokenizer(text, truncation=True, max_length=16, return_tensors="pt")
        ids = model.generate(**inputs, forced_bos_token_id=first, num_beams=4, max_length=16)
        return [{"translation_text": tokenizer.decode(ids[0], skip_special_tokens=True)}]

    task = "translation_fra_Latn_to_deu_Latn"
    expected = [translate("fra_Latn", "deu_Latn"), translate("deu_Latn", "eng_Latn")]
    assert expected[0] != expected[1]
    assert ask(folder, "abc", task) == expected[0]
    assert ask(folder, "abc", task, src_lang="deu_Latn", tgt_lang="eng_Latn") == expected[1]
    assert ask(folder, "ab" * 20, task, truncation="only_first") == translate(
        "fra_Latn", "deu_Latn", "ab" * 20
    )
    with pytest.raises(HandrailError, match=r"'tgt_lang' is 'fr', which this model lacks.*: fra_Latn\."):
        ask(folder, "abc", task, tgt_lang="fr")
    with pytest.raises(HandrailError, match="needs 'src_lang' and 'tgt_lang'"):
        ask(folder, "abc", "translation")
