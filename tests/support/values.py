"""Small cases whose results are known."""

import torch


def column(*values, dtype=torch.float32):
    """(1, 1, len(values), 1)."""
    return torch.tensor(values, dtype=dtype).view(1, 1, -1, 1)


def base_case(dtype=torch.float32):
    return column(1, dtype=dtype), column(0, 1, 2, 3, dtype=dtype), column(1, 2, 3, 4, dtype=dtype)


def assert_values(result, expected, tolerance=1e-4):
    """The expected values are given to four decimals. One number stands for every element."""
    result = result.detach().double().flatten().cpu()
    expected = torch.as_tensor(expected, dtype=torch.float64, device="cpu").flatten().expand_as(result)
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)
