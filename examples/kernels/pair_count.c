// The histogram of the distances between near points in a periodic box. A row starts with x, y and z.
// Output j counts the ordered pairs from j * BIN_WIDTH up to the next bin.
//
//     hetrun kernel pair_count.c --input points.npy --targets points.npy --periodic 50 --cutoff 5 --outputs 20 --set BIN_WIDTH=0.25 -o counts.npy

void scatter(const real *other, const real *point, Sums sums) {
    if (ITEM_INDEX == TARGET_INDEX) return;
    // `other` arrives as its image that is nearest to `point`.
    real dx = other[0] - point[0], dy = other[1] - point[1], dz = other[2] - point[2];
    add(sums, sqrt(dx * dx + dy * dy + dz * dz) / BIN_WIDTH, 1);
}
