//! The launch, as a macro, since the two versions' clients and arguments have no trait in common.

/// `$argument` makes a buffer's argument from its handle and its length.
macro_rules! launch {
    ($client:expr, $form:expr, $stored:expr, $output:expr, $argument:path) => {{
        use $crate::recipe::{Input, Launch, UNITS_IN_A_CUBE, VECTOR_BYTES};

        let Launch { recipe, units, stored_words, output_words, geometry, sections } =
            Launch::of($form, $stored.size_in_used(), $output.size_in_used());
        let cube = CubeDim::new_1d(UNITS_IN_A_CUBE);
        let count = cubecl::calculate_cube_count_elemwise($client, units, cube);
        let (points, point_words) = match recipe.points() {
            Some(bytes) => ($client.create_from_slice(bytes), bytes.len() / 4),
            None => ($stored.clone(), stored_words),
        };
        // SAFETY: `Launch::of` has checked that the buffers have these lengths.
        let [points, words, vectors, output] = unsafe {
            [
                $argument(points, point_words),
                $argument($stored.clone(), stored_words),
                $argument($stored, stored_words),
                $argument($output, output_words),
            ]
        };
        let [a, b, c, d, e, f, g, h] = geometry;
        let geometry = kernel::GeometryLaunch::new(a, b, c, d, e, f, g, h);
        let [a, b, c, d, e] = sections;
        let sections = kernel::SectionsLaunch::new(a, b, c, d, e);
        let launch = match recipe.input {
            Input::Blocks(_) => kernel::expand::launch_unchecked,
            Input::Cast(_) | Input::Rotated(_) | Input::Lossless => kernel::expand::launch,
        };
        let lanes = VECTOR_BYTES / 4;
        // SAFETY: only GGUF's blocks go unchecked, where checks would take a tenth of the time. A
        // unit ends unless its first element exists. Rows hold whole blocks, whose vectors come in
        // fours, so its second vector lies in the same block. It reads only words with a byte of
        // that block, at places that no stored value bears on, and `stored` is padded to words. A
        // codebook has a point for every index that its fields can hold.
        unsafe {
            launch(
                $client, count, cube, lanes, words, vectors, points, output, geometry, sections,
                recipe,
            )
        }
    }};
}

pub(crate) use launch;
