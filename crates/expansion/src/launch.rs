//! The launches, as macros, since the two versions' clients and arguments have no trait in common.
//! `$argument` makes a buffer's argument from its handle and its length.

/// The grid, the arguments that describe the weight, and the output.
macro_rules! common_arguments {
    ($client:expr, $launch:expr, $stored:expr, $output:expr, $argument:path) => {{
        let $crate::recipe::Launch {
            recipe,
            units,
            stored_words,
            output_words,
            geometry,
            sections,
        } = $launch;
        let cube = CubeDim::new_1d($crate::recipe::UNITS_IN_A_CUBE);
        let count = cubecl::calculate_cube_count_elemwise($client, units, cube);
        let (points, point_words) = match recipe.points() {
            Some(bytes) => ($client.create_from_slice(bytes), bytes.len() / 4),
            None => ($stored.clone(), stored_words),
        };
        // SAFETY: making the `Launch` has checked that the buffers have these lengths.
        let buffers = unsafe {
            [
                $argument($stored.clone(), stored_words),
                $argument($stored, stored_words),
                $argument(points, point_words),
                $argument($output, output_words),
            ]
        };
        let [a, b, c, d, e, f, g, h] = geometry;
        let geometry = kernel::GeometryLaunch::new(a, b, c, d, e, f, g, h);
        let [a, b, c, d, e] = sections;
        (count, cube, buffers, geometry, kernel::SectionsLaunch::new(a, b, c, d, e), recipe)
    }};
}

macro_rules! launch_expansion {
    ($client:expr, $form:expr, $stored:expr, $output:expr, $argument:path) => {{
        use $crate::recipe::{Input, Launch, VECTOR_BYTES};

        let launch = Launch::of($form, $stored.size_in_used(), $output.size_in_used());
        let (count, cube, [words, vectors, points, output], geometry, sections, recipe) =
            $crate::launch::common_arguments!($client, launch, $stored, $output, $argument);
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

macro_rules! launch_product {
    ($client:expr, $weight:expr, $rows:expr, $input:expr, $output:expr, $argument:path) => {{
        use $crate::product::Product;

        let (form, layout, stored) = $weight;
        let sizes = [&stored, &$input, &$output].map(Handle::size_in_used);
        let Product { launch, input_words, matrix } = Product::of(form, layout, $rows, sizes);
        let (count, cube, [words, vectors, points, output], geometry, sections, recipe) =
            $crate::launch::common_arguments!($client, launch, stored, $output, $argument);
        // SAFETY: `Product::of` has checked that it has this length.
        let input = |it| unsafe { $argument(it, input_words) };
        let (floats, quads) = (input($input.clone()), input($input));
        let ([a, b, c, d, e], lanes) = (matrix, $crate::recipe::VECTOR_BYTES / 4);
        let matrix = matvec::MatrixLaunch::new(a, b, c, d, e);
        match layout.runs_along_inputs() {
            true => matvec::along_inputs::launch(
                $client,
                count,
                cube,
                lanes,
                words,
                vectors,
                points,
                floats,
                quads,
                output,
                geometry,
                sections,
                matrix,
                recipe,
                $rows as u32,
            ),
            false => matvec::along_outputs::launch(
                $client, count, cube, lanes, words, vectors, points, floats, output, geometry,
                sections, matrix, recipe,
            ),
        }
    }};
}

pub(crate) use {common_arguments, launch_expansion, launch_product};
