"""The path from decoded pixels to features on an NVIDIA card."""
