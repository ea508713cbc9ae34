"""The time and memory that ``autotp train`` takes to go through a data file before step 1, at two sizes.

python benchmarks/start_up.py [--megabytes 10]

Each figure is from a process of its own, with one thread. The tokenizer only looks up whole words.
"""

import argparse
import csv
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import harness
import pyarrow.parquet
import tokenizers
import transformers
from testbed.ranks import processes

from autotp.cli import data

FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "parquet")
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"
CHATS = 200


def write(path, records):
    with path.open("w", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            writer = csv.DictWriter(file, list(records[0]), delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(records)
        elif path.suffix == ".json":
            json.dump(records, file)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def survey(path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0, "end": 1}, unk_token="word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template=TEMPLATE)
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    data.require_text(data.Source(path, None, tokenizer))
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024


def growth(pool, path, records_at):
    figures = []
    for factor in (1, 10):
        write(path, records_at(factor))
        figures.append(pool.apply(survey, (path,)))
    (seconds, megabytes), (more_seconds, more_megabytes) = figures
    times = {"Seconds": seconds, "Seconds at 10 times": more_seconds, "Growth": more_seconds / seconds}
    return times | {"MB": megabytes, "MB at 10 times": more_megabytes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=10)
    megabytes = parser.parse_args().megabytes
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def pairs(factor):  # of 2,000 bytes each
        return [{"prompt": f"{n:019} " * 50, "completion": f"{n:019} " * 49} for n in range(500 * megabytes * factor)]

    def chats(factor):
        turns = [{"role": role, "content": "word " * 20} for role in ("user", "assistant")]
        return [{"messages": turns * 10 * factor}] * CHATS

    with tempfile.TemporaryDirectory() as folder, processes.Pool(1, maxtasksperchild=1) as pool:
        figures = {f"{megabytes} MB of .{kind}": growth(pool, Path(folder, f"data.{kind}"), pairs) for kind in FORMATS}
        figures[f"{CHATS} chats of 10 turns"] = growth(pool, Path(folder, "chats.jsonl"), chats)
    harness.keep("start_up", figures)


if __name__ == "__main__":
    main()
