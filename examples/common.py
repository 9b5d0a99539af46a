"""The command line that the five failures share."""

import argparse


def run(train, description):
    """`train(device, fixed)` returns the findings, which the guard has already shown as warnings."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="run with the fix")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    args = parser.parse_args()
    if not train(args.device, args.fixed):
        print("No leak was found.")
