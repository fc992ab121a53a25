"""``python -m sb3_polyak``, the same as ``sb3-polyak``."""

from sb3_polyak.cli import main

if __name__ == "__main__":
    main()
