"""The PaddlePaddle adapter."""
