import numpy as np
import tritonclient.http as triton

TEXTS = ["Where is my parcel?", "The package has not arrived yet.", "Do you sell gift cards?"]

text = triton.InferInput("TEXT", [len(TEXTS), 1], "BYTES")
text.set_data_from_numpy(np.array(TEXTS, object)[:, None])
with triton.InferenceServerClient("http://127.0.0.1:8000".removeprefix("http://")) as client:
    first, *others = client.infer("embed", [text]).as_numpy("VECTOR")
for other, vector in zip(TEXTS[1:], others, strict=True):
    print(f"{first @ vector:.2f}  {other}")
