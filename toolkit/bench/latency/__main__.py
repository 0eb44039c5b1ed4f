from toolkit.bench.latency.runner import main

main()
