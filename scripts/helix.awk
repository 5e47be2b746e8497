# Prints a PQR file of a DNA double helix with 60 base pairs, as a sample input.
#
# It is a coarse model, for trying hetrun and not for science. It has B-DNA's rise and twist, and
# eight sites to a nucleotide, whose made-up charges add up to -1.

BEGIN {
    radians = atan2(0, -1) / 180
    # Name, distance from the axis, angle, height, charge, radius.
    sites = split("P 8.9 95 2.1 1.2 2.1;OP1 10.2 91 1.9 -0.8 1.7;OP2 8.8 103 1.3 -0.8 1.7;" \
                  "O5' 7.7 88 1.8 -0.5 1.7;C1' 5.9 67 0.5 0.4 1.9;O3' 8.8 61 0.8 -0.5 1.7;" \
                  "N1 4.6 77 0.4 -0.3 1.8;C4 2.0 85 0.2 0.3 1.9", site, ";")
    print "REMARK   a coarse model of a DNA double helix"
    # The second strand is the first, turned upside down.
    for (turn = 1; turn >= -1; turn -= 2) {
        for (pair = 1; pair <= 60; pair++)
            for (n = 1; n <= sites; n++) {
                split(site[n], s, " ")
                angle = (36 * pair + turn * s[3]) * radians
                printf "ATOM  %5d %-4s  %s %4d    %8.3f%8.3f%8.3f %7.4f %6.4f\n", ++serial, s[1],
                    (turn > 0 ? "DA A" : "DT B"), pair, s[2] * cos(angle), s[2] * sin(angle),
                    3.38 * pair + turn * s[4], s[5], s[6]
            }
        print "TER"
    }
    print "END"
}
