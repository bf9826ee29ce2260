"""Writes scores and outputs in the decoder's stored form, for runs too odd or large to decode."""

from predictor.checkpoints import scores


def store(output_dir, dataset, step, metrics, outputs=None):
    directory = output_dir / f"decoder_{dataset}"
    directory.mkdir(parents=True, exist_ok=True)
    name = scores.outputs_file(step) if outputs else None
    if name:
        (directory / name).write_bytes(b"".join(scores.output_line(*pair) for pair in outputs))
    score = scores.Score(step, step, metrics, f"weights {step}", None, "toy.Model", name)
    (directory / scores.record_file(step)).write_text(scores.record_text(score))
    (directory / scores.score_file(step)).write_text(scores.score_text(metrics.items()))


def translation(source, target, *hypotheses, score=-1.0):
    """A key and a value as Lingvo's translation tasks give them."""
    beams = "".join(f" hyp{n}: {text} score{n}: {score - n}" for n, text in enumerate(hypotheses))
    return source, f"src: {source} tgt: {target} {beams}"


def store_a_drop(output_dir):
    """Three steps on dev, of which the second is best, and one on test."""
    before = [
        translation("one two three", "eins zwei drei", "eins zwei drei", "eins"),
        translation("four five", "vier fünf", "vier fünf", "vier"),
        translation("six", "sechs", "sieben", "sechs"),
        translation("nine", "neun", "neun", "null"),
        translation("ten", "zehn", "zehn", "elf"),
    ]
    after = [
        translation("ten", "zehn", "zehn", "elf"),
        translation("four five", "vier fünf", "vier vier", "vier"),
        translation("one two three", "eins zwei drei", "eins", "eins zwei"),
        translation("six", "sechs", "sechs", "sieben"),
        translation("nine", "neun", "neun", "acht", score=-2.5),
    ]
    counts = {"examples/sec": 50.0, "total_samples": 5.0}
    store(output_dir, "dev", 100, {"bleu": 0.25, "wer": 0.75, **counts}, before[:1])
    store(output_dir, "dev", 200, {"bleu": 0.875, "wer": 0.125, **counts}, before)
    store(output_dir, "dev", 300, {"bleu": 0.5, "wer": 0.375, **counts}, after)
    store(output_dir, "test", 200, {"bleu": 0.75, "wer": 0.25, **counts})
    return output_dir


HOSTILE = [
    "</script><script>document.title = 'taken'</script>",
    "<img src=x onerror=\"document.title = 'taken'\"> <!--",
    "\"><b id='injected'>{{ 7 * 7 }}</b>",
    '=HYPERLINK("x"), "quoted"\nsecond line',
    "\x1b[31mred \u2028 \ud800 \x00",
]
