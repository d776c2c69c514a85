"""What a user asks for, step by step. Only here do images, memory and learners meet."""
