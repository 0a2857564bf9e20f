imports: [$import benchmarks.small_cnn]
model: small_cnn
