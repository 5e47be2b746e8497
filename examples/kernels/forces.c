// The gravitational force on a unit mass at each body, from all the others, with G = 1.
// A row is x, y, z and the mass. SOFT is Plummer's softening length. The result has three columns.
//
//     hetrun kernel forces.c --input bodies.npy --targets bodies.npy --values 3 --set SOFT=0.01 -o forces.npy

void term(const real *other, const real *body, real *force) {
    if (ITEM_INDEX == TARGET_INDEX) return;
    real dx = other[0] - body[0], dy = other[1] - body[1], dz = other[2] - body[2];
    real near = rsqrt(dx * dx + dy * dy + dz * dz + SOFT * SOFT);
    real pull = other[3] * near * near * near;
    force[0] = pull * dx;
    force[1] = pull * dy;
    force[2] = pull * dz;
}
