use burn_backend::ops::ActivationOps;
use burn_backend::{Backend, Scalar};

use crate::OffloadBackend;

impl<B: Backend> ActivationOps<Self> for OffloadBackend<B> {
    forward! { Never:
        gelu(tensor: Float) -> Float;
        sigmoid(tensor: Float) -> Float;
        log_sigmoid(tensor: Float) -> Float;
        softmax(tensor: Float, dim: usize) -> Float;
        log_softmax(tensor: Float, dim: usize) -> Float;
        softmin(tensor: Float, dim: usize) -> Float;
    }

    forward! { Possible:
        leaky_relu(tensor: Float, negative_slope: Scalar) -> Float;
        relu(tensor: Float) -> Float;
        relu_backward(output: Float, grad: Float) -> Float;
        prelu(tensor: Float, alpha: Float) -> Float;
        gelu_backward(x: Float, grad: Float) -> Float;
        sigmoid_backward(output: Float, grad: Float) -> Float;
        hard_sigmoid(tensor: Float, alpha: Scalar, beta: Scalar) -> Float;
        log_sigmoid_backward(x: Float, grad: Float) -> Float;
    }
}
