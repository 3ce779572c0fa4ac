"""From a picture's file to logits, against each family's processor and model in transformers."""

import io

import pytest
import torch
import transformers
from PIL import Image

from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Modality
from handrail.media.decoders import Decoders
from tests.support.checkpoints import (
    greedy_reference,
    greedy_run,
    process_chat,
    save_tiny_llava,
    save_tiny_smolvlm,
)
from tests.support.clips import make_clip, make_picture
from tests.support.engines import assert_same_prompt, assert_same_results, load_engine, prompt_maker


class Family:
    def __init__(self, folder, decoders):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        self.engine = load_engine(folder)
        self.build = prompt_maker(folder, self.engine, decoders)


@pytest.fixture(scope="module", params=["idefics3", "llava", "llava_next"])
def family(request, tmp_path_factory):
    save, decoders = save_tiny_smolvlm if request.param == "idefics3" else save_tiny_llava, Decoders()
    yield Family(save(tmp_path_factory.mktemp("model"), request.param), decoders)
    decoders.close()


@pytest.mark.parametrize("sizes", [[(1, 1)], [(3, 200)], [(150, 2)], [(64, 64)], [(640, 200), (90, 121)]])
def test_pictures_of_any_shape(family, sizes):
    files = [make_picture(size) for size in sizes]
    images = [{"type": "image", "image": Image.open(io.BytesIO(file))} for file in files]
    inputs = process_chat(family.processor, [*images, {"type": "text", "text": "What?"}])
    prompt = family.build(*(Media(Modality.IMAGE, file) for file in files), "What?")
    assert_same_prompt(prompt, inputs)
    assert_same_results(greedy_run(family.engine, [prompt], 4), [greedy_reference(family.model, inputs, 4)])


def test_one_tile_is_the_overview(family):
    file = make_picture((300, 200))
    [whole], [low] = (
        family.build(Media(Modality.IMAGE, file, one_tile=one)).visuals for one in (False, True)
    )
    [tile] = low.tiles
    overview = whole.tiles[-1 if family.model.config.model_type == "idefics3" else 0]
    assert torch.cosine_similarity(tile.flatten(), overview.flatten(), 0) > 0.99
    greedy_run(family.engine, [family.build(Media(Modality.IMAGE, file, one_tile=True))], 1)


def test_a_video_is_refused(family):
    with pytest.raises(HandrailError, match="reads text and images"):
        family.build(Media(Modality.VIDEO, make_clip(2)))


def test_a_thin_strip_is_not_blown_up(family):
    strip = Media(Modality.IMAGE, make_picture((1, 20_000)))
    if family.model.config.model_type == "idefics3":
        assert len(family.build(strip).visuals[0].tiles) == 3
    else:
        with pytest.raises(HandrailError, match="1x20000"):
            family.build(strip)
