"""Small random encoders, and what transformers and sentence-transformers answer with them."""

import json
import pathlib
import sys

import sentence_transformers
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

WORDS = "the a cat dog sat ran on under mat tree quickly café Paris is not very good bad , . !"
TEXTS = [
    "The cat sat on the mat.",
    "a dog",
    "Café in PARIS is  not very good! 猫 <pad> [SEP]",
    "",
    " the dog ran quickly under a tree, " * 12,
    "cats sat",
    "very bad",
    "Paris is good , the mat is bad .",
]
PAIRS = [[TEXTS[a], TEXTS[b]] for a, b in [(0, 1), (4, 2), (1, 4), (4, 4), (6, 7), (5, 0)]]
LABELS = ["entails", "neutral", "contradicts"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.3}
LIMIT = 32
CLASSIFIERS = {
    "bert": ("bert", {"id2label": dict(enumerate(LABELS))}),
    "distilbert": ("distilbert", {"num_labels": 2, "hidden_dim": 48}),
    "roberta": ("roberta", {"num_labels": 1, "type_vocab_size": 1}),
    "xlm": ("xlm-roberta", {"num_labels": 3, "problem_type": "multi_label_classification"}),
}


def tokenizer_of(family):
    corpus = [*TEXTS[:2], WORDS, WORDS.lower()]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family.endswith("bert"):
        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split(), "cafe", "##s"]
        vocabulary = {name: number for number, name in enumerate(names)}
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return kind(vocab=vocabulary, do_lower_case=family != "bert")
    if family == "roberta":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(corpus, 300, 1, False, specials)
        model = json.loads(trained.to_str())["model"]
        return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    pieces = sorted({"▁", *(f"▁{word}" for word in WORDS.split()), *WORDS.replace(" ", "")})
    scored = [(piece, -1.0 - number / 100) for number, piece in enumerate(pieces)]
    return transformers.XLMRobertaTokenizer([(name, 0.0) for name in specials] + scored)


def made(kind, family, folder, **fields):
    tokenizer = tokenizer_of(family)
    tokenizer.model_max_length = LIMIT
    sizes = {k: v for k, v in SIZES.items() if (family, k) != ("distilbert", "intermediate_size")}
    positions = LIMIT + 2 * family.endswith("roberta")
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=positions, **sizes, **fields
    )
    model = kind.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family == "distilbert":
        # As the first models on the hub have it.
        vocabulary = sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().get)
        (folder / "vocab.txt").write_text("".join(f"{each}\n" for each in vocabulary))
        (folder / "tokenizer.json").unlink()


def classified(folder, inputs, labels=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    sides = [inputs] if isinstance(inputs[0], str) else list(map(list, zip(*inputs, strict=True)))
    batch = tokenizer(*sides, truncation=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        found = model(**batch, labels=None if labels is None else torch.tensor(labels))
    ids = [row[mask > 0].tolist() for row, mask in zip(batch.input_ids, batch.attention_mask)]  # noqa: B905
    loss = None if labels is None else found.loss.item()
    return {"logits": found.logits.tolist(), "ids": ids, "labels": labels, "loss": loss}


def embedded(folder, texts=TEXTS, **options):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, **options).tolist()


def encoders(directory):
    torch.manual_seed(0)
    answers = {"texts": TEXTS, "pairs": PAIRS}
    targets = {
        "bert": [0, 1, 2, 2, 1, 0],
        "distilbert": [0, 1, 1, 0, 1, 1],
        "roberta": [0.5, 1.0, 4.0, 2.0, 2.0, 0.0],
        "xlm": [[float(number >> bit & 1) for bit in range(3)] for number in range(6)],
    }
    for name, (family, fields) in CLASSIFIERS.items():
        made(transformers.AutoModelForSequenceClassification, family, directory / name, **fields)
        answers[name] = {
            "texts": classified(directory / name, TEXTS),
            "pairs": classified(directory / name, PAIRS, targets[name]),
        }
    reranker = sentence_transformers.CrossEncoder(str(directory / "roberta"), device="cpu")
    answers["ranked"] = reranker.predict([[TEXTS[0], each] for each in TEXTS if each]).tolist()

    made(transformers.AutoModelForMaskedLM, "bert", directory / "masked")
    answers["masked"] = embedded(directory / "masked")
    modes = list(modules.Pooling.POOLING_MODES)
    parts = [
        modules.Transformer(str(directory / "masked"), max_seq_length=20),
        modules.Pooling(32, modes, include_prompt=False),
        modules.Dense(32 * len(modes), 16),
        modules.Normalize(),
    ]
    with torch.no_grad():
        parts[2].linear.weight *= 0.3
    prompts = {"query": "is the cat ", "document": "a "}
    model = sentence_transformers.SentenceTransformer(
        modules=parts, prompts=prompts, default_prompt_name="document", device="cpu"
    )
    model.save(str(directory / "sentences"), create_model_card=False)
    answers["sentences"] = embedded(directory / "sentences")
    answers["queries"] = embedded(directory / "sentences", prompt_name="query")
    (directory / "answers.json").write_text(json.dumps(answers))


def pretrained(kind, folder, inputs):
    """Prints the answers of a model's own library to the JSON file `inputs`."""
    given = json.loads(pathlib.Path(inputs).read_text())
    if kind == "rank":
        found = sentence_transformers.CrossEncoder(folder, device="cpu").predict(given).tolist()
    else:
        found = embedded(folder, given) if kind == "embed" else classified(folder, given)["logits"]
    print(json.dumps(found))


if __name__ == "__main__":
    if sys.argv[1] == "encoders":
        encoders(pathlib.Path(sys.argv[2]))
    else:
        pretrained(*sys.argv[1:])
