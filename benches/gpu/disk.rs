//! The stack, streamed from a checkpoint: in RAM, from the page cache and from a cold disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use burn_offload::{Checkpoint, MemorySize, Offload, OffloadConfig};
use burn_offload_support::anonymous_memory;
use burn_offload_support::timing::median;
use burn_store::{ModuleSnapshot, SafetensorsStore};
use memmap2::MmapMut;
use rustix::fs::{Advice, Mode, OFlags, fadvise, open};
use serde_json::json;

use crate::measure::free_pool;
use crate::stack::{BLOCKS, config, input, resident, step};
use crate::table::{Row, Table, millis};
use crate::{Args, Offloaded, Plain};

const HOST_BUDGET: MemorySize = MemorySize::bytes(512 << 20);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Ram,
    PageCache,
    ColdDisk,
}

pub fn tiers(args: &Args) -> Result<Table> {
    // The temporary folder may be in RAM.
    let folder = tempfile::tempdir_in(".")?;
    let path = folder.path().join("stack.safetensors");
    let reference = resident(BLOCKS)?;
    let expected = step(&reference, &input(args.length()))?.into_data();
    reference.save_into(&mut SafetensorsStore::from_file(&path))?;
    File::open(&path)?.sync_all()?;
    drop(reference);
    free_pool()?;

    let measure = |source: Source| -> Result<Row> {
        let mut settings = OffloadConfig::new().with_weight_budget(args.budget_or(432));
        if source != Source::Ram {
            settings = settings.with_host_budget(HOST_BUDGET);
        }
        let input = input::<Offloaded>(args.length());
        let (memory_before, start) = (anonymous_memory()?, Instant::now());
        let offload =
            Offload::<Plain>::new(&Default::default(), settings.with_trace(args.trace.is_some()))?;
        let model =
            offload.load(config(BLOCKS).init(&Default::default()), Checkpoint::open(&path)?)?;
        let set_up = start.elapsed().as_secs_f64();

        let warm_up = if source == Source::ColdDisk { 2 } else { 6 };
        let (mut steps, mut reads, mut disk_speeds) = (Vec::new(), Vec::new(), Vec::new());
        let (mut outputs, mut memory) = (Vec::new(), 0);
        for index in 0..warm_up + usize::from(args.repeats) {
            if source == Source::ColdDisk {
                if index >= warm_up {
                    disk_speeds.push(disk_speed(&path)?);
                }
                evict(&path)?;
            }
            let (read_before, start) = (offload.report().read_bytes, Instant::now());
            outputs.push(step(&model, &input)?);
            steps.push(start.elapsed().as_secs_f64());
            reads.push((offload.report().read_bytes - read_before) as f64);
            memory = memory.max(anonymous_memory()?.saturating_sub(memory_before));
        }
        args.write_trace(&offload)?;

        let (first_step, report) = (steps[0], offload.report());
        let (seconds, read) = (median(steps.split_off(warm_up)), median(reads.split_off(warm_up)));
        let disk_speed = (!disk_speeds.is_empty()).then(|| median(disk_speeds));
        Ok(vec![
            ("source", json!(format!("{source:?}"))),
            ("set_up_ms", millis(set_up)),
            ("first_step_ms", millis(first_step)),
            ("step_ms", millis(seconds)),
            ("read_bytes_a_step", json!(read as u64)),
            ("read_gb_per_s", json!(read / seconds / 1e9)),
            ("disk_gb_per_s", json!(disk_speed.map(|speed| speed / 1e9))),
            ("ratio_to_disk", json!(disk_speed.map(|speed| seconds / (read / speed)))),
            ("direct_share", json!(report.direct_read_bytes as f64 / report.read_bytes as f64)),
            ("identical", json!(outputs.into_iter().all(|it| it.into_data() == expected))),
            ("streamed_weight_bytes", json!(report.models[0].offloaded_bytes)),
            ("host_memory_growth_bytes", json!(memory)),
        ])
    };
    [Source::Ram, Source::PageCache, Source::ColdDisk]
        .into_iter()
        .map(measure)
        .collect::<Result<_>>()
        .map(Table)
}

fn evict(path: &Path) -> Result<()> {
    Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?)
}

/// In bytes a second: the whole file by direct I/O, with many requests in flight.
fn disk_speed(path: &Path) -> Result<f64> {
    const REQUEST: usize = 4 << 20;
    const THREADS: usize = 16;
    let file = File::from(open(path, OFlags::RDONLY | OFlags::DIRECT, Mode::empty())?);
    let (len, next, start) = (file.metadata()?.len(), AtomicU64::new(0), Instant::now());
    let read_on = || {
        let mut buffer = MmapMut::map_anon(REQUEST)?;
        let offsets = std::iter::repeat_with(|| next.fetch_add(REQUEST as u64, Relaxed));
        offsets
            .take_while(|&offset| offset < len)
            .try_for_each(|offset| file.read_at(&mut buffer, offset).map(drop))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(read_on)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("reading does not panic"))
    })?;
    Ok(len as f64 / start.elapsed().as_secs_f64())
}
