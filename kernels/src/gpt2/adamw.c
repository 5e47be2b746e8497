// Step::apply of adamw.rs, operation for operation, so that a GPU and the master give the same bits.
KERNEL void adamw(TENSOR(gradient), TENSOR(weights), TENSOR(means), TENSOR(squares), i64 count,
                  float clipping, float shrinking, float rate, float spread) {
    OPEN_GRADIENT(gradient);
    OPEN(weights);
    OPEN(means);
    OPEN(squares);
    const i64 i = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
    if (i >= count) return;
    const float grad = (float)gradient[i] * clipping;
    const float mean = means[i] + ADAMW_MEAN_GAIN * (grad - means[i]);
    const float square = ADAMW_SQUARE_DECAY * squares[i] + ADAMW_SQUARE_GAIN * grad * grad;
    means[i] = mean;
    squares[i] = square;
    weights[i] = weights[i] * shrinking - rate * (mean / (sqrt(square) * spread + ADAMW_EPSILON));
}
