from specjax.eval.cli import main

raise SystemExit(main())
