//! The speed of expanding each of GGUF's block types.

use anyhow::Result;
use burn::nn::{Linear, LinearConfig};
use burn_offload::Checkpoint;
use burn_offload_support::testing::{BLOCK_TYPES, Gguf, finite_blocks};
use burn_offload_support::timing::interleaved;
use serde_json::json;

use crate::formats::{AMPLE, expand_all};
use crate::table::Table;
use crate::{Args, Offloaded};

/// That of FLUX's feed-forward layers.
const SHAPE: [usize; 2] = [12288, 3072];
const LAYERS: usize = 2;
const PASSES: usize = 24;

pub fn expansion(args: &Args) -> Result<Table> {
    let (folder, mut rows) = (tempfile::tempdir()?, Vec::new());
    for (number, kind) in BLOCK_TYPES {
        let (blocks, path) =
            (finite_blocks(0, kind, SHAPE[0] * SHAPE[1]), folder.path().join(kind.name));
        let add = |file: Gguf, layer| {
            file.with_tensor(&format!("{layer}.weight"), number, &SHAPE, &blocks)
        };
        (0..LAYERS).fold(Gguf::default(), add).write(&path);

        let (offload, config) =
            (args.offload(Some(AMPLE))?, LinearConfig::new(SHAPE[1], SHAPE[0]).with_bias(false));
        let model = [(); LAYERS].map(|()| config.init(&Default::default()));
        let model: [Linear<Offloaded>; LAYERS] =
            offload.load(model, Checkpoint::open(path)?.with_pytorch_layout())?;
        let mut time = || expand_all(model.iter().cycle().take(PASSES * LAYERS));
        time()?;
        let [seconds_per_byte] = interleaved(args.repeats, [&mut time])?;
        rows.push(vec![
            ("type", json!(kind.name)),
            ("expansion_gb_per_s", json!(1e-9 / seconds_per_byte)),
        ]);
    }
    Ok(Table(rows))
}
