// A step of Sinkhorn's iteration for optimal transport, in logarithms, so that a small EPSILON
// underflows nothing. An item is x, y, z and its potential; a target starts with x, y and z.
// A target's new potential is EPSILON * (the logarithm of its mass - its output).
//
//     hetrun kernel sinkhorn.c --input from.npy --targets to.npy --reduce logsumexp --set EPSILON=0.001 -o sums.npy

real term(const real *from, const real *to) {
    real dx = from[0] - to[0], dy = from[1] - to[1], dz = from[2] - to[2];
    return (from[3] - (dx * dx + dy * dy + dz * dz)) / EPSILON;
}
