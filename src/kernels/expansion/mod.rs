//! Launches the kernel that turns a packed weight into an ordinary tensor.

mod blocks;
mod kernel;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use burn_backend::{DType, Shape};
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_offload_core::storage::Form;
use burn_offload_core::storage::codec::{Codec, Grid, Minifloat};
use burn_offload_core::tensor::{Axes, Layout};
use burn_std::Metadata;
use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::convert::ToBurn;
use crate::device::cube::allocate;
use kernel::{
    Cut, GeometryLaunch, Input, Lie, Recipe, Scales, SectionsLaunch, VECTOR_BYTES, expand,
};

const UNITS_IN_A_CUBE: u32 = 256;

#[derive(Debug)]
pub(crate) struct Expansion<R: CubeRuntime> {
    /// The packed bytes, as words.
    stored: CubeTensor<R>,
    codec: Codec,
    layout: Layout,
    axes: Axes,
    path: Arc<str>,
}

impl<R: CubeRuntime> Expansion<R> {
    /// `stored` must be exactly the bytes of `form`, which must be packed.
    pub fn new(
        client: ComputeClient<R>,
        device: R::Device,
        stored: Handle,
        form: &Form,
        axes: &Axes,
        path: &Arc<str>,
    ) -> Self {
        let words = Metadata::new([form.byte_len() / 4], [1]);
        Self {
            stored: CubeTensor::new(client, stored, words, device, DType::U32),
            codec: form.codec().expect("only a packed weight is expanded"),
            layout: form.layout.clone(),
            axes: axes.clone(),
            path: path.clone(),
        }
    }

    pub fn dtype(&self) -> DType {
        self.layout.dtype.to_burn()
    }

    pub fn shape(&self) -> Shape {
        self.axes.arrange(&self.layout.shape).into()
    }

    /// The result is in the pool's memory, with the strides that an upload would give it.
    pub fn launch(&self) -> CubeTensor<R> {
        let Self { stored, layout, axes, .. } = self;
        let vectors = layout.padded_bytes().div_ceil(VECTOR_BYTES);
        let over = |handle, metadata, dtype| {
            CubeTensor::new(stored.client.clone(), handle, metadata, stored.device.clone(), dtype)
        };
        let path = self.path.clone();
        let purpose = move || format!("expanding `{path}`");
        let output = allocate(&stored.client, &stored.device, vectors * VECTOR_BYTES, purpose);
        let words = Metadata::new([vectors * VECTOR_BYTES / 4], [1]);
        let (cube, recipe) = (CubeDim::new_1d(UNITS_IN_A_CUBE), self.recipe());
        let units = vectors / recipe.vectors_of_a_unit() as usize;
        let count = cubecl::calculate_cube_count_elemwise(&stored.client, units, cube);
        let input = || stored.clone().into_array_arg();
        let written = over(output.clone(), words, DType::U32).into_array_arg();
        macro_rules! launch_with {
            ($launch:path) => {
                $launch(
                    &stored.client,
                    count,
                    cube,
                    VECTOR_BYTES / 4,
                    input(),
                    input(),
                    written,
                    self.geometry(vectors),
                    self.sections(),
                    recipe,
                )
            };
        }
        match self.codec {
            // SAFETY: a unit ends unless its first element exists. Rows hold whole blocks, whose
            // vectors come in fours, so its second vector lies in the same block. It reads only
            // words with a byte of that block, at places that no stored value bears on, and
            // `stored` is padded to whole words. The checks would take a tenth of its time.
            Codec::Blocks(_) => unsafe { launch_with!(expand::launch_unchecked) },
            Codec::Cast(_) | Codec::Lossless(_) => launch_with!(expand::launch),
        }
        over(output, Metadata::new(self.shape(), axes.arrange(&layout.strides())), self.dtype())
    }

    fn grid(&self) -> Option<Grid> {
        match self.codec {
            Codec::Cast(cast) => cast.grid,
            Codec::Lossless(_) | Codec::Blocks(_) => None,
        }
    }

    fn recipe(&self) -> Recipe {
        let layout = &self.layout;
        let lanes = VECTOR_BYTES / layout.dtype.size();
        let is_aligned = !layout.is_padded() || layout.width().is_multiple_of(lanes);
        let scales = self.grid().map(|grid| {
            let is_in_one_row = is_aligned && grid.width.is_multiple_of(lanes);
            let lie = match grid.block_width {
                _ if grid.scale_count() == 1 => Lie::Shared,
                block if is_in_one_row && block.is_multiple_of(lanes) => Lie::Shared,
                1 if is_in_one_row => Lie::Consecutive,
                _ => Lie::Scattered,
            };
            let cut = |count, block| match (count, block) {
                (1, _) => Cut::Nowhere,
                (_, 1) => Cut::Everywhere,
                _ => Cut::InBlocks,
            };
            Scales {
                lie,
                rows: cut(grid.rows(), grid.block_height),
                columns: cut(grid.columns(), grid.block_width),
            }
        });
        Recipe {
            input: match self.codec {
                Codec::Cast(cast) => Input::Cast(cast.code),
                Codec::Lossless(_) => Input::Lossless,
                Codec::Blocks(kind) => Input::Blocks(*kind),
            },
            scales,
            output: match self.dtype() {
                DType::BF16 => Some(Minifloat::BF16),
                DType::F16 => Some(Minifloat::F16),
                _ => None,
            },
            is_padded: layout.is_padded(),
            is_aligned,
        }
    }

    fn geometry(&self, vectors: usize) -> GeometryLaunch<R> {
        let layout = &self.layout;
        let grid = self.grid().unwrap_or_else(|| Grid::whole(&layout.shape));
        GeometryLaunch::new(
            vectors as u32,
            layout.shape.num_elements() as u32,
            layout.width() as u32,
            (layout.pitch / VECTOR_BYTES) as u32,
            grid.width as u32,
            grid.block_height as u32,
            grid.block_width as u32,
            grid.columns() as u32,
        )
    }

    fn sections(&self) -> SectionsLaunch<R> {
        let word = |byte: usize| (byte / 4) as u32;
        match self.codec {
            Codec::Cast(cast) => SectionsLaunch::new(word(cast.scales_at()), 0, 0, 0, 0),
            Codec::Blocks(_) => SectionsLaunch::new(0, 0, 0, 0, 0),
            Codec::Lossless(it) => SectionsLaunch::new(
                0,
                word(it.codes_at()),
                word(it.index_at()),
                word(it.escapes_at()),
                it.least_exponent.into(),
            ),
        }
    }
}
