//! Makes a video with Wan 2.1, or with the pipeline that the first argument names. It needs ffmpeg.

use burn_offload_pipelines::{
    DiffusionOptions, DiffusionPipeline, DiffusionRequest, Error, VideoWriter,
};

fn main() -> Result<(), Error> {
    let model = std::env::args().nth(1).unwrap_or("Wan-AI/Wan2.1-T2V-1.3B-Diffusers".to_owned());
    let mut video = VideoWriter::new("kite.mp4", 16)?;
    let mut pipeline = DiffusionPipeline::load(DiffusionOptions::new(model), |_| {})?;

    let request = DiffusionRequest::new("a red kite");
    let latents = pipeline.denoise(&request, |event| println!("{event:?}"))?;
    pipeline.decode(&latents, &request.cancel, |_| {}, |frame| video.write(&frame))?;
    video.finish()
}
