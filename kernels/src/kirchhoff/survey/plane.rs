//! Points on the map, and the axes that suit them.

/// The greatest magnitude of a coordinate or a distance.
pub const LENGTH_MAX: f64 = 1e9;

pub type Point = [f64; 2];

pub fn minus(a: Point, b: Point) -> Point {
    [a[0] - b[0], a[1] - b[1]]
}

/// `point + factor * step`.
pub fn moved(point: Point, step: Point, factor: f64) -> Point {
    [point[0] + factor * step[0], point[1] + factor * step[1]]
}

pub fn dot(a: Point, b: Point) -> f64 {
    a[0] * b[0] + a[1] * b[1]
}

pub fn cross(a: Point, b: Point) -> f64 {
    a[0] * b[1] - a[1] * b[0]
}

/// Uses only correctly rounded operations, as does all of the geometry, so that every machine
/// finds the same image.
pub fn length(a: Point) -> f64 {
    dot(a, a).sqrt()
}

/// Axes `u` along `direction` and `v` to the left of it.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Frame {
    pub origin: Point,
    /// A unit vector.
    pub direction: Point,
}

impl Frame {
    /// `u` runs along `step` or against it, whichever is towards greater x, or else greater y.
    pub fn along(origin: Point, step: Point) -> Self {
        let [x, y] = step.map(|part| part / length(step));
        let direction = match () {
            () if y.is_nan() || y.abs() < 1e-9 => [1.0, 0.0],
            () if x.abs() < 1e-9 => [0.0, 1.0],
            () => [x.abs(), y * x.signum()],
        };
        Self { origin, direction }
    }

    /// `u` runs along `step` or across it, whichever is nearer to x.
    pub fn square_to(origin: Point, [x, y]: Point) -> Self {
        Self::along(origin, if x.abs() >= y.abs() { [x, y] } else { [-y, x] })
    }

    /// `u` runs the way in which `points` spread the most.
    pub fn principal(points: &[Point]) -> Self {
        let relative = || points.iter().map(|point| minus(*point, points[0]));
        let mean = relative().fold([0.0; 2], |sum, p| moved(sum, p, 1.0 / points.len() as f64));
        let [xx, xy, yy] = relative()
            .map(|point| minus(point, mean))
            .fold([0.0; 3], |[xx, xy, yy], [x, y]| [xx + x * x, xy + x * y, yy + y * y]);
        let root = length([xx - yy, 2.0 * xy]);
        let step = if xx >= yy { [xx - yy + root, 2.0 * xy] } else { [2.0 * xy, yy - xx + root] };
        Self::along(moved(points[0], mean, 1.0), step)
    }

    pub fn local(&self, point: Point) -> Point {
        let relative = minus(point, self.origin);
        [dot(self.direction, relative), cross(self.direction, relative)]
    }

    pub fn map(&self, [u, v]: Point) -> Point {
        let [x, y] = self.direction;
        moved(moved(self.origin, [x, y], u), [-y, x], v)
    }
}

/// The least and the greatest of each coordinate.
pub fn extent(points: impl Iterator<Item = Point>) -> [Point; 2] {
    points.fold([[f64::MAX; 2], [f64::MIN; 2]], |[low, high], [u, v]| {
        [[low[0].min(u), low[1].min(v)], [high[0].max(u), high[1].max(v)]]
    })
}

pub fn sort(points: &mut [Point]) {
    points.sort_unstable_by(|a, b| a[0].total_cmp(&b[0]).then(a[1].total_cmp(&b[1])));
}

/// The smallest convex polygon around some points, anticlockwise.
pub struct Hull(Vec<Point>);

impl Hull {
    pub fn around(points: &[Point]) -> Self {
        let mut sorted = points.to_vec();
        sort(&mut sorted);
        let mut corners = Vec::new();
        for _ in ["lower side", "upper side"] {
            let mut side: Vec<Point> = Vec::new();
            for point in &sorted {
                while matches!(side[..], [.., a, b] if cross(minus(b, a), minus(*point, a)) <= 0.0)
                {
                    side.pop();
                }
                side.push(*point);
            }
            corners.extend(&side[..side.len() - 1]);
            sorted.reverse();
        }
        Self(corners)
    }

    fn edges(&self) -> impl Iterator<Item = (Point, Point)> {
        self.0.iter().zip(self.0.iter().cycle().skip(1)).map(|(a, b)| (*a, minus(*b, *a)))
    }

    pub fn area(&self) -> f64 {
        self.edges().map(|(start, edge)| cross(minus(start, self.0[0]), edge) / 2.0).sum()
    }

    /// The axes of the smallest rectangle around the hull, or the map's if they do about as well.
    pub fn frame(&self) -> Frame {
        let area = |frame: &Frame| {
            let [low, high] = extent(self.0.iter().map(|corner| frame.local(*corner)));
            (high[0] - low[0]) * (high[1] - low[1])
        };
        let map = Frame::along(self.0[0], [1.0, 0.0]);
        // The edges of a very round hull differ little, so some of them suffice.
        let edges = self.edges().step_by(self.0.len().div_ceil(1000));
        let turned = edges.map(|(_, edge)| Frame::square_to(self.0[0], edge));
        let best = turned.map(|frame| (area(&frame), frame)).min_by(|a, b| a.0.total_cmp(&b.0));
        best.filter(|(least, _)| *least < 0.98 * area(&map)).map_or(map, |(_, frame)| frame)
    }
}
