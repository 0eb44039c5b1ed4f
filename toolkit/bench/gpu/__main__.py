import sys

from toolkit.bench.gpu.qualification import main

sys.exit(main())
