"""`python -m fgvc_fast`, which is how torchrun and accelerate start the command line."""

from fgvc_fast.cli import main

raise SystemExit(main())
