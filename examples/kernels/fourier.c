// The Fourier transform of samples at any places, at any wave vectors: F(k) = sum of f exp(-i k.x).
// An item is x, y, z and the value f; a target is a wave vector. The result is complex.
//
//     hetrun kernel fourier.c --input samples.npy --targets waves.npy --complex -o spectrum.npy

void term(const real *sample, const real *k, real *out) {
    real phase = k[0] * sample[0] + k[1] * sample[1] + k[2] * sample[2];
    out[0] = sample[3] * cos(phase);
    out[1] = -sample[3] * sin(phase);
}
