"""Check tiny versions of many architectures against one process, and report each rank's share.

python benchmarks/architectures.py [--tp 2 3 4] [NAME ...]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import compare
from ranks import Ranks

NAMES = """llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj codegen opt bloom falcon mpt
gpt_bigcode olmo2 starcoder2 bert t5 vit whisper"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split())
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--inductor", action="store_true")
    arguments = parser.parse_args()
    ranks, failed = Ranks(), False
    print("| model | tp | largest error | parameters | matrix work | all-reduces | all-gathers |\n" + "|---" * 7 + "|")
    for tp in arguments.tp:
        for name in arguments.names:
            try:
                results = ranks(tp, compare.survey_zoo, name, inductor=arguments.inductor)
            except AssertionError as error:
                failed = True
                print(f"| {name} | {tp} | FAILED: {str(error).strip().splitlines()[-1]} |", flush=True)
                continue
            error, parameters, work = (max(each[key] for each in results) for key in ("error", "parameters", "work"))
            counts = [results[0]["collectives"].get(kind, 0) for kind in ("all_reduce", "all_gather")]
            print(
                f"| {name} | {tp} | {error:.0e} | {parameters:.3f} | {work:.3f} | {counts[0]} | {counts[1]} |",
                flush=True,
            )
    ranks.close()
    sys.exit(failed)


if __name__ == "__main__":
    main()
