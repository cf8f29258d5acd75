"""What the tests share. Nothing here uses the product's arithmetic."""
