"""`python -m looptir.cli`, for where the `looptir` command is not on PATH."""

from looptir.cli import main

raise SystemExit(main())
