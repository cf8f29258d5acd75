"""What differs between releases of torch, and how we join in other libraries' imports and exports."""
