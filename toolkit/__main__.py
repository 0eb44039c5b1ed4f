from toolkit.commands import main

raise SystemExit(main())
