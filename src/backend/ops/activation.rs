use burn_backend::ops::ActivationOps;
use burn_backend::{Backend, Scalar};

use crate::OffloadBackend;

impl<B: Backend> ActivationOps<Self> for OffloadBackend<B> {
    forward! { Never:
        gelu, sigmoid, log_sigmoid: (tensor: Float) -> Float;
        softmax, log_softmax, softmin: (tensor: Float, dim: usize) -> Float;
    }

    forward! { Possible:
        leaky_relu: (tensor: Float, negative_slope: Scalar) -> Float;
        relu: (tensor: Float) -> Float;
        relu_backward, prelu, gelu_backward, sigmoid_backward, log_sigmoid_backward:
            (output: Float, grad: Float) -> Float;
        hard_sigmoid: (tensor: Float, alpha: Scalar, beta: Scalar) -> Float;
    }
}
