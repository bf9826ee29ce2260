"""The parts that model families are made of. A layer says what to compute, and a backend how."""
