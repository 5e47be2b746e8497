// The 10 points that are nearest to each query, nearest first. A row starts with x, y and z.
// squares.npy gets the squares of their distances, and rows.npy their row numbers.
//
//     hetrun kernel neighbours.c --input points.npy --targets queries.npy --reduce smallest:10 --indices rows.npy -o squares.npy

real term(const real *point, const real *query) {
    real dx = point[0] - query[0], dy = point[1] - query[1], dz = point[2] - query[2];
    return dx * dx + dy * dy + dz * dz;
}
