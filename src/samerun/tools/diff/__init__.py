"""`samerun diff`: what two stored runs were made from, and where their logs part. It runs none of their code."""
